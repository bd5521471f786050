name: code-usefulness
criterion: How useful is the code for the task?
levels:
  0: useless
  1: barely helps
  2: needs big changes
  3: needs small changes
  4: solves it
