"""Writes a run's model for TF Serving, ONNX Runtime or LiteRT, and tries it on its pictures.

python -m bcn_keras.export --workdir=runs/photos --export_dir=serving/photos
"""
