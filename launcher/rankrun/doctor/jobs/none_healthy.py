"""Prints its rank."""

import json
import os

print(json.dumps({"rank": int(os.environ["RANK"])}))
