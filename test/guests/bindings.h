// Includes the wit-bindgen bindings of the world that this component is built for.
#pragma once

#ifdef SERVER
#include "server.h"
typedef server_string_t text_t;
typedef server_list_u8_t bytes_t;
#else
#include "client.h"
typedef client_string_t text_t;
typedef client_list_u8_t bytes_t;
#endif
