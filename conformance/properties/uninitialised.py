from conformance.properties import defines


@defines("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
def no_values(sample, result):
    return ()
