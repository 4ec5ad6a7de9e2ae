"""Many new pictures at once: their answers, their audit, and where they are filed."""
