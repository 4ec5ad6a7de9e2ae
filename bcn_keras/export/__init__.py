"""Writes a run's model for TF Serving, ONNX Runtime or LiteRT, or the run as one .zip file.

python -m bcn_keras.export --workdir=runs/photos --export_dir=serving/photos
"""
