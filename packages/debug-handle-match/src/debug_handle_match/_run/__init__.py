"""Get the candidate's values.

probe     which values to ask for in each run, within the memory budget
exported  a candidate that runs on a backend, after `expose` has made those values outputs
hooked    a candidate that can't be exported, and shows them through module hooks
search    a fault that exposure hides
branches  a fault inside a `cond`
"""
