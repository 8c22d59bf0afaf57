from .compat import TESTED as TESTED
from .compat import release_of as release_of
from .compat import untested as untested
