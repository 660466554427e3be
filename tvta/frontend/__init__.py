"""The front end: from an utterance's events to the mouth, the word and the events that the model counts.

Each decision is written once, in `localization`, `mouth`, `activity`, `template`, `endpoints` and `hot_pixels`. Those
functions take a namespace `ops`. With `tvta.frontend.native` they compute on numbers and NumPy arrays, and with
`export.frontend.traced` they emit ONNX nodes. Code that takes `ops` must therefore:

- branch on data with `ops.cond` or `ops.where`, and combine conditions with `&`, `|` and `ops.logical_not`;
- use only operators, `round`, `math.ceil`, `math.floor`, NumPy's elementwise functions, and the functions of `ops`;
- keep the operands of `//` and `%` non-negative, because ONNX rounds a quotient towards zero.
"""
