"""What runs within a rehearsed rank. Each part adapts a library only once the script imports it."""
