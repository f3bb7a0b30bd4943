"""What Lightning's `Trainer` does around an optimizer's step, done without one."""
