"""How the ranks ended, in; who is to blame, out. Pure functions of recorded facts."""
