# A template for your own labelled file. Copy it, or use it as it is:
#   judgesmith run own-data --set data.source=labels.csv --rubric rubric.yaml --out run
model: Qwen/Qwen3-8B
data:
  source: labels.csv
  # rubric: rubric.yaml
  # columns: {instruction: question, response: answer, label: grade}
  # label_source: people
  dev: 0.15
  test: 0.25
  # Public rows to train on as well, here two for each of yours. Dev and test stay your own.
  # mix:
  #   - {source: prometheus-eval/Feedback-Collection, weight: 2}
lora: {rank: 16, alpha: 32}
train: {epochs: 3, rows_per_step: 20, learning_rate: 1.0e-4, max_tokens: 4096}
dev: {checks: 6, mode: best}
