"""What a report checks afresh before it is shown. A test plants a fault for each check."""
