# The grid that SELP's authors chose from on validation classes (section 4.3 of the paper).
method: selp
recipe: paper
prompt_length: {grid: [8, 16]}
alpha: {grid: [0.5, 0.6, 0.7, 0.8]}
