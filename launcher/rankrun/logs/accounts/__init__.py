"""What each family of clues amounts to. The verdict chooses among these accounts."""
