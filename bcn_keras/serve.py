"""Answers over HTTP as TF Serving does, and has a page for trying the model.

python -m bcn_keras.serve --workdir=runs/photos
"""

from bcn_keras.cli import command
from bcn_keras.server.options import ServeOptions

if __name__ == "__main__":
    command.run(command.on_run("serve"), ServeOptions, __doc__)
