# DQN with TIRE on the seven games that the paper names: 21 runs.
name: tire-atari-dqn
project: tire-torchrl
method: grid
metric: {name: human_normalized_score, goal: maximize}
program: tire
command: ["${env}", "${program}", dqn, "${args}"]
parameters:
  preset: {value: paper}
  steps: {value: 500000000}  # 2B frames
  seed: {values: [1, 2, 3]}
  task:
    values:
      - ALE/Freeway-v5
      - ALE/Gravitar-v5
      - ALE/MontezumaRevenge-v5
      - ALE/Pitfall-v5
      - ALE/PrivateEye-v5
      - ALE/Solaris-v5
      - ALE/Venture-v5
