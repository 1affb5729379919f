"""Making the jobs that exist match the XPs that are wanted: plan, claim, submit and cancel."""
