"""The code that runs inside a rank's own process, where this package is imported as `_rankrun`.

It uses only the standard library, relative imports and Python 3.8 syntax, because the rank's Python may not
have rankrun installed. The modules that `site/sitecustomize.py` loads before the script import only built-in
modules: any other import would shadow a user's module of the same name.
"""
