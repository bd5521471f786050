name: answer-relevance
version: 1
author: judgesmith
criterion: Does the response address what the instruction asks?
levels:
  1: It is about something else, or evades the request.
  2: It is on the topic, but does not take up the request.
  3: It takes up part of the request, or buries it among unrelated matter.
  4: It takes up the whole request, with a little that is beside the point.
  5: It takes up the whole request and nothing else.
passing: 4
ignore:
  - Whether the answer is correct.
