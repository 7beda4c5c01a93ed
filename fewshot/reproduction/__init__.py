"""The papers' tables: the plan of runs, their evaluation, and the result tables. Imports no Ray."""
