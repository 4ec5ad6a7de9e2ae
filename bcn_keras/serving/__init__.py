"""Running a trained model: batched inference, and the SavedModel for TF Serving."""
