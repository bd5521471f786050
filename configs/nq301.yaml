# A 135M judge of short answers, trained on evouna without nq301's questions and tested on all of nq301.
# To keep a run within minutes on a CPU, it takes a part of evouna, and leaves out its long answers.
model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
data: {source: evouna, limit: 7000, test: nq301, licence: Apache-2.0}
train: {epochs: 1, learning_rate: 5.0e-4, max_tokens: 250}
dev: {checks: 1, rows: 500, calibrate: cuts}
