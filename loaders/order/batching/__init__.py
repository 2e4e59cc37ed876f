"""One file for each value of `batching=`."""
