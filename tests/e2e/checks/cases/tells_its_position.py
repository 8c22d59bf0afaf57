"""It notes where in its log each epoch begins."""

import sys

start = sys.stdout.tell()
print("OK!", start >= 0)
