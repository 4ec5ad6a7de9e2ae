"""Writes a page for labelling the pictures that would teach the model most.

python -m bcn_keras.review --workdir=runs/photos --images=new_photos --output=review.html
"""

from bcn_keras.cli import command
from bcn_keras.season.options import ReviewOptions

if __name__ == "__main__":
    command.run(command.on_run("review"), ReviewOptions, __doc__)
