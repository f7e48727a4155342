"""The predictor file, the upgrade of older files, and the layout of each format.

A predictor, version 1, is a safetensors file. Its metadata has `format`, which is "torchsets predictor";
`format_version`; `description`; and `sha256`, of the description and then of each tensor's name, shape and
bytes in the order of the names. That finds damage, and is no signature. The description is JSON with these
keys:

- `arguments` has those of `SetClassifier`, as in a config. {"tensor": NAME} stands for a table of numbers or
  an infinity, and {"type": "own …"} for what `load` asks for.
- `weights` is a digest of the model's state at calibration, as float32 values in any order, or null.
- `threshold` is a digest of the rule's threshold, and `attributes` has those of the user's own modules.
- `model` has the `name`, `revision`, `checkpoint`, `size`, `preprocessing` and `features` of a named model,
  the checkpoint's entry whose `averaged` weights were taken, and what `preprocess` makes of a `test_image`,
  which is an empty list if that is random. Large JPEGs are `reduced_to` that least side, or else decoded
  whole, and `any_reduced` says whether the rows had such a photo.
- `probe` has the `layer` that a probe replaces, and its `classes`.
- `summary` is for people to read.

Its tensors are `state.*`, the `state_dict` without the model; `probe.*`; `table.*`, to which the arguments
refer; and `random.*`, the state of each part's generator. A path in `model` that begins with a dot is
relative to the file's folder. Without `averaged`, a checkpoint's plain weights are used. A `preprocessing` of
only `mean` and `std` scales and crops to `size`, also in place of a Hugging Face processor. One with
`pixels`, which is [C, H, W], and `white`, which is 1 or 255, is for a model without a preprocessing of its
own.

A `state_dict`, version 1, holds only tensors. Each fitted module's `_extra_state` is JSON in a uint8 tensor,
with `format`, the `settings` that the state is valid for, and `facts`, whose keys are the fields of that
module's `Facts` class. A fact that has its default is left out, and older files lack later ones. So a
predictor that was set by unit before `by_unit` existed speaks of rows, and one without a full `profile`
cannot be monitored in full, until it is calibrated again. The stages are under `_stages.0` and so on, and the
choice of `auto` is under `_choice`.

Outputs, version 1, are an uncompressed NumPy .npz. It holds `format_version`, which is 1 if absent, and each
field of `Outputs` that is set, under its name. `form` is stored as `score_form`, and each value per row as
`per_row.NAME`. `origin` is stored as `model_origin`, which is JSON like a predictor's `model`, with the
digest of its `weights`. bfloat16 is stored as float32.

A monitor's state, version 2, is a safetensors file. Its metadata has `format`, which is "torchsets monitor";
`format_version`; `delta`; a digest of the `classifier`; and a `digest` of these arrays:

- `all.*` and `labelled.*` have the bets and counts for all rows, and for the labelled ones.
- `sampling` and `excess` have the counts of accepted rows, and their balance among the labels.
- `seen.*` has, for each row, 64-bit digests of its `photo`, `id`, `path` and `outputs`, a `sketch` of its
  outputs, whether it is `labelled`, and whether it is the `last` of an input.
- `fed` has digests of the last 1000 inputs that version 1 counted.

`excess` and each of `seen.*` are left out if they hold only zeros, and version 1 has neither.

An exported predictor is an ONNX file whose producer is "torchsets". The manual's page on deploying lists its
inputs, outputs and metadata, and the columns of a log of its answers. `labelling/_state.py` has the layout
of a labeller's state.
"""
