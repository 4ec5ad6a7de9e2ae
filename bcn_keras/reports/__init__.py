"""The results that a person looks at: a model's figures, its report, heat maps and plots."""
