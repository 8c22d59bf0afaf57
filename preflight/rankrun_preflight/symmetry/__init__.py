"""Will every host run the same job?"""
