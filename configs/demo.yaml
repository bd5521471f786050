# `judgesmith run` with no CONFIG. The rows are generated, and their labels are true by construction.
model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
data: {source: demo, licence: Apache-2.0}
loss: {squared_error: 0.5}
train: {epochs: 1, rows_per_step: 10, learning_rate: 1.0e-3}
dev: {checks: 3}
report: {mode: score}
