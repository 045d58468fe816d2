# The paper's beta, kappa and lambda (--weight), and a value on either side of each: 81 runs.
# Beta and lambda act only through their product.
name: tire-beta-kappa-lambda
project: tire-torchrl
method: grid
metric: {name: human_normalized_score, goal: maximize}
program: tire
command: ["${env}", "${program}", ppo, "${args}"]
parameters:
  preset: {value: paper}
  steps: {value: 500000000}  # 2B frames
  seed: {values: [1, 2, 3]}
  task:
    values:
      - ALE/MontezumaRevenge-v5
  tire.beta: {values: [0.03, 0.1, 0.3]}
  tire.kappa: {values: [50, 500, 5000]}
  weight: {values: [0.25, 0.5, 1.0]}
