"""Diagnoses hangs and failures, and names the ranks at fault. Everything here is a pure function of facts."""
