"""The little that runs within a rank."""
