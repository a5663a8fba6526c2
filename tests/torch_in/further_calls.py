def further_calls():
    return []
