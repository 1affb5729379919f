_target_: my_solver.MySolver
