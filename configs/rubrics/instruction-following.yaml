name: instruction-following
version: 1
author: judgesmith
criterion: Does the response meet every explicit requirement in the instruction and in any system message, such
  as task, format, length, language and what to leave out?
levels:
  1: It does not attempt the task.
  2: It attempts the task, and breaks most requirements.
  3: It does the task, and clearly breaks a requirement.
  4: It meets every requirement, with a slip that would not need fixing.
  5: It meets every requirement exactly.
passing: 4
ignore:
  - Qualities that nobody asked for.
  - Whether its facts are right.
