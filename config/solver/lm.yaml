_target_: orchestrator.recipes.lm.LMSolver
held_out: 0.05 # Without datasource.valid, this share of the end of the text validates.
prompt: "The "
sample_bytes: 120
temperature: 0.8
random_tokens: false # Train on noise in place of text, to measure speed.
