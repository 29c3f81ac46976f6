"""The built-in sampler and learner, which share one loaded model. `assembly.Engine` builds them."""
