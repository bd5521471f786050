name: helpfulness
criterion: How much does the response help the person who asked?
levels:
  0: not at all
  1: a little
  2: partly
  3: mostly
  4: fully
