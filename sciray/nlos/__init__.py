"""Non-line-of-sight (NLOS) imaging: transient captures, classical solvers and the simulator."""
