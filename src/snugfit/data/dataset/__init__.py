"""Tables as a task's rows: labelled, counted, audited and split."""
