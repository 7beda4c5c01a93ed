"""A classifier for the user's classes: fitting, calibration, prediction and export. It imports no Ray."""
