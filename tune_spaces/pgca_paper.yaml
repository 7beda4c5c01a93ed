# PGCA's paper fixes its settings and prints no grid. These are its inner rate, 0.01, and the ends of the
# inner-loop settings of PBML, on which it builds.
method: pgca
recipe: paper
inner_lr: {grid: [0.001, 0.01]}
inner_steps: {grid: [20, 50]}
