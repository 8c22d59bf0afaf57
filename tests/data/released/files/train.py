import sitelib

sitelib.wait_for_all()
