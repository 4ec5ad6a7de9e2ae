"""What a person looks at: the report, heat maps and plots."""
