module {
  aie.device(npu2_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_1 = aie.tile(0, 1)
    %tile_0_2 = aie.tile(0, 2)
    %tile_0_3 = aie.tile(0, 3)
    func.func private @command_64_64(memref<64xi8>, memref<16xi32>) attributes {link_with = "command_e6a2b2af3e53.o"}
    func.func private @clear(memref<64xi8>) attributes {link_with = "patterns_e3b0c44298fc.o"}
    func.func private @scan(memref<64xi8>, memref<64xi8>) attributes {link_with = "patterns_e3b0c44298fc.o"}
    func.func private @salt(memref<64xi8>, memref<16xi32>, memref<64xi8>) attributes {link_with = "patterns_e3b0c44298fc.o"}
    aie.objectfifo @orders_0(%tile_0_0, {%tile_0_1}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<128xi8>>
    aie.objectfifo @orders_0_0(%tile_0_1, {%tile_0_2}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @orders_0_1(%tile_0_1, {%tile_0_3}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @y_0(%tile_0_1, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<128xi8>>
    aie.objectfifo @y_0_0(%tile_0_2, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @y_0_1(%tile_0_3, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @x_0(%tile_0_0, {%tile_0_1}, [6 : i32, 6 : i32]) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @x_0_all(%tile_0_1, {%tile_0_2, %tile_0_3}, [6 : i32, 2 : i32, 2 : i32]) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo.link [@orders_0] -> [@orders_0_0, @orders_0_1]([] [0, 64])
    aie.objectfifo.link [@y_0_0, @y_0_1] -> [@y_0]([0, 64] [])
    aie.objectfifo.link [@x_0] -> [@x_0_all]([] [])
    %buffer_command_0_2 = aie.buffer(%tile_0_2) {sym_name = "command_0_2"} : memref<16xi32>
    %buffer_state_0_2 = aie.buffer(%tile_0_2) {sym_name = "state_0_2"} : memref<64xi8>
    %buffer_command_0_3 = aie.buffer(%tile_0_3) {sym_name = "command_0_3"} : memref<16xi32>
    %buffer_state_0_3 = aie.buffer(%tile_0_3) {sym_name = "state_0_3"} : memref<64xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @orders_0_0(Consume, 1) : memref<64xi8>
        func.call @command_64_64(%1, %buffer_command_0_2) : (memref<64xi8>, memref<16xi32>) -> ()
        aie.objectfifo.release @orders_0_0(Consume, 1)
        %2 = memref.load %buffer_command_0_2[%c0] : memref<16xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          func.call @clear(%buffer_state_0_2) : (memref<64xi8>) -> ()
          %5 = memref.load %buffer_command_0_2[%c1] : memref<16xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            %8 = aie.objectfifo.acquire @x_0_all(Consume, 1) : memref<64xi8>
            func.call @scan(%8, %buffer_state_0_2) : (memref<64xi8>, memref<64xi8>) -> ()
            aie.objectfifo.release @x_0_all(Consume, 1)
          }
          %9 = aie.objectfifo.acquire @y_0_0(Produce, 1) : memref<64xi8>
          func.call @salt(%buffer_state_0_2, %buffer_command_0_2, %9) : (memref<64xi8>, memref<16xi32>, memref<64xi8>) -> ()
          aie.objectfifo.release @y_0_0(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.core(%tile_0_3) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @orders_0_1(Consume, 1) : memref<64xi8>
        func.call @command_64_64(%1, %buffer_command_0_3) : (memref<64xi8>, memref<16xi32>) -> ()
        aie.objectfifo.release @orders_0_1(Consume, 1)
        %2 = memref.load %buffer_command_0_3[%c0] : memref<16xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          func.call @clear(%buffer_state_0_3) : (memref<64xi8>) -> ()
          %5 = memref.load %buffer_command_0_3[%c1] : memref<16xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            %8 = aie.objectfifo.acquire @x_0_all(Consume, 1) : memref<64xi8>
            func.call @scan(%8, %buffer_state_0_3) : (memref<64xi8>, memref<64xi8>) -> ()
            aie.objectfifo.release @x_0_all(Consume, 1)
          }
          %9 = aie.objectfifo.acquire @y_0_1(Produce, 1) : memref<64xi8>
          func.call @salt(%buffer_state_0_3, %buffer_command_0_3, %9) : (memref<64xi8>, memref<16xi32>, memref<64xi8>) -> ()
          aie.objectfifo.release @y_0_1(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.runtime_sequence(%arg0: memref<384xi8>, %arg1: memref<384xi8>, %arg2: memref<128xi8>) {
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 384][0, 0, 0, 1]) {id = 0 : i64, metadata = @y_0, issue_token = true} : memref<384xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 128][0, 0, 0, 1]) {id = 4 : i64, metadata = @orders_0} : memref<128xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 384][0, 0, 0, 1]) {id = 8 : i64, metadata = @x_0} : memref<384xi8>
      aiex.npu.dma_wait {symbol = @y_0}
    }
  }
}
