"""The little that runs within a rank, where this package goes by the name `_rankrun`.

It is loaded before the script, so at first it imports only built-in modules: anything else would take
the place of a user's module of the same name.
"""
