"""One file for each value of `shuffle=`."""
