"""The checks that an agent makes by itself, with no word from the other hosts."""
