# A 135M judge of one-line programs, against conala's graders and recorded GPT-3.5. It learns from the graders alone.
model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
data: {source: conala, licence: Apache-2.0}
loss: {squared_error: 0.5, soft_targets: true}
train: {epochs: 2, learning_rate: 5.0e-4}
dev: {checks: 2, calibrate: cuts}
