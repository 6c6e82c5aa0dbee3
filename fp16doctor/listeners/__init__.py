"""What each command does with a running loop. They hear the events of `loop`, and patch nothing."""
