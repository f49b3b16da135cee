"""Direct photometric multi-view stereo: a plane sweep, then Gauss-Newton on heights, poses and photometry.

`fit` states the objective and runs the steps. `config` holds the constants.
"""
