"""Can all ranks complete a collective together?"""
