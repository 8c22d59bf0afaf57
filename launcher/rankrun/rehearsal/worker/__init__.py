"""The code that runs inside a rehearsed rank. A library is patched only once the script imports it."""
