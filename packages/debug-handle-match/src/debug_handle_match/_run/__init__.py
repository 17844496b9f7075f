"""Check an exported program on a backend.

lowered      the steps, in order; `beyond` adds the module itself and its `gradients`
probe        which values to ask for in each run, within the memory budget
exported     a candidate that runs on a backend, after `expose` has made those values outputs
hooked       a candidate that can't be exported, and shows them through module hooks
shipped      a candidate that is a file, and shows only its outputs
search       a fault that exposure hides
branches     a fault inside a `cond`
failure      the ops on which a backend crashes
writes       a write to a buffer or an input that is lost
output_loss  the layer that costs a quantized model's output most
"""
