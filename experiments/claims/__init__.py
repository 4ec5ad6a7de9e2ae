"""The comparisons of docs/claims.md."""
